"""Running a user's script so that no file that was there before is changed or removed.

There are two layers. The kernel confines the script and all that it starts: with an `overlay`,
which also takes its writes, or else with `landlock`, which only refuses them. Inside each Python
process, `redirect` sends the writes that the kernel would not take to a `shadow` folder.

`runner.Sandbox` is the way in. The rest runs as Python starts, so it imports little.
"""
