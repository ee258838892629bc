"""The Ray back end. Only this package imports Ray.

Each executor is hosted by an actor. These properties of Ray shape the design:

- Actor calls run at most once, and an unreachable actor may still be alive. Any Ray error counts as
  a lost executor. The actor is killed, and only our dispatcher retries.
- An async actor's calls keep no order. One send is in flight at a time.
- Actors and objects die with their owner. The driver owns all of them, so nothing outlives it.
- A worker kills its direct children as it exits. The supervisor runs behind a stand-in, and so
  lives to clean up.
- Large arguments and results go through the object store. Messages have no size limit of ours.
- A stored object of 8 kB or more crosses the network once for each node, and so do weights over
  128 kB. Smaller ones go with the call.
"""

import logging

# In a notebook, importing Ray advertises ipywidgets, for displays that we never show.
logging.getLogger("ray.widgets.util").addFilter(lambda record: record.levelno > logging.INFO)
