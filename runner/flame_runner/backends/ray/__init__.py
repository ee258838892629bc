"""The Ray back end. Only this package imports Ray."""

import logging

# In a notebook, importing Ray advertises ipywidgets, for displays that we never show.
logging.getLogger("ray.widgets.util").addFilter(lambda record: record.levelno > logging.INFO)
