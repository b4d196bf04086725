"""Many runs, shared out among workers."""
