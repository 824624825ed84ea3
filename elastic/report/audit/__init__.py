"""What an audit found, in the sentences and tables that the terminal and the page both show.

`counted` words what the log shows, and `predicted` what the replays do. `answer` puts the most
important of both first, and `tables` has the detail behind that.
"""
