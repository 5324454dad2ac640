"""A folder for each paper. `loopjax.registry` finds them, and nothing else imports one."""
