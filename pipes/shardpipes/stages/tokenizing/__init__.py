"""The stage behind `.tokenize()`. It uses the user's tokenizer, and imports no tokenizer library.

- `tokenize`: the stage, which reads items ahead and encodes them in batches.
- `encoder`: one interface to the kinds of tokenizer, with their end token and their fingerprint.
- `chats`: renders a chat with the tokenizer's template, and finds the assistant's turns in it.
- `quoted_tokens`: keeps the names of special tokens as plain text where a message quotes them.
"""
