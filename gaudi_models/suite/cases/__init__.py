"""The axes of the matrix, case ids, workloads, and the choice of what runs."""
