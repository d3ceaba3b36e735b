"""The executor for many hosts: each slot is a Ray actor that runs jobs on its node."""
