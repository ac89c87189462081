"""What outlives a reload and is common to all workers: engines, queues and quotas."""
