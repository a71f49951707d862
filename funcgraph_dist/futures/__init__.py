"""`SyncAsyncFuture`, and an order of completion that is the same on every replay."""
