"""Runs everything that needs a GPU within a time limit, and writes the results to a folder.

    python3 -m tests.gpu_check FOLDER

It installs and downloads nothing. The folder gets summary.md, results.json and log.txt, which are brought up to date
whenever a job starts or ends. The exit status is 1 if anything failed, crashed, or ran out of time.

Each job is a process of its own, and this one never imports torch, so no fault of the device can stop it.
"""
