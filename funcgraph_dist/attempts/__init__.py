"""The worker's side of a call: a job, its slot, and the threads and the loop that attempts run on."""
