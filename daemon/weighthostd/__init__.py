"""The weighthost daemon. Nothing in this package is a public interface."""
