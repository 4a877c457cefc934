"""What the tests of every package share: real ranks, toy models and plain reference loops."""
