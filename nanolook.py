# Makes this flat checkout importable as the package `nanolook`. The wheel leaves this file out.
__path__ = [__import__("os").path.dirname(__file__)]
