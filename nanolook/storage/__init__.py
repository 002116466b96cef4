"""Files on disk and on the hub, and the settings that they hold."""
