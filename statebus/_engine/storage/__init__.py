"""Reading logs from the store, and keeping recent states in memory.

The store is the truth, and what is here can always be rebuilt from it. The cache holds each
session's last known state. The reader brings that state up to date by folding the records that
came after it, and a checkpoint lets it skip records that no longer matter.
"""
