"""Running a user's script so that no file that was there before is changed or removed.

There are two layers. The kernel confines the script and all that it starts (`confinement`): with
overlays, which also take its writes, or else with Landlock, which only refuses them. Inside each
Python process, `redirect` sends the writes that no overlay takes to copies in a `shadow` folder.

Start reading at `runner.Sandbox`. The rest runs as Python starts, so it imports little.
"""
