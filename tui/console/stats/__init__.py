"""The view of an nvdlfw_inspect statistics log."""
