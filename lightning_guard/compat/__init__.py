"""Every private name of torch and Python, and what differs between platforms."""
