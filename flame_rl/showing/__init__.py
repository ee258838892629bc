"""From a stored run to something to look at or to deploy: plots, videos and ONNX graphs."""
