"""The report of any run, for someone who has no mpconsole."""
