"""Running what a compose file describes, for the frameworks that hand over one."""
