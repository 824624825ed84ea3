"""How fast the scheduler believes that jobs run.

`model` caches a profile's predictions for one request, and `scaling` turns them into the goodput
that policies see. `learning` corrects them from reported step times, with the filter in `kalman`.
"""
