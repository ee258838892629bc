"""The Flame back end. Only this package imports flamepy.

A Runner is an application, and each executor has a session with one worker. A worker runs one
task at a time, so the two ends take turns: each task carries bytes to the executor, and returns
what the executor has sent since the last.
"""
