"""Chats: records become messages, a template renders them, and the assistant's part of that text becomes a mask."""
