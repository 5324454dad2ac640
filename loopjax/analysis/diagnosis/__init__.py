"""`loopjax diagnose`: what a looped model computes, retains and can reuse, and how to run it."""
