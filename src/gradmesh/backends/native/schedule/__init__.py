"""Planning the statements' loops, threads and memory."""
