"""How the files and records of a corpus become text and chats."""
