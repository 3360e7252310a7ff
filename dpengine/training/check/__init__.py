"""`Engine.check`: comparing several devices with one."""
