"""Random notebooks, run plainly and through nblaunch. Values and aliasing must come out the same."""
