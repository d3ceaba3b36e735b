"""Code that runs inside the user's own process, which may have no mpconsole.

`core.devices.injection` copies these files into a folder for `PYTHONPATH`. So they import only the
standard library and each other, and suit Python 3.9.
"""
