"""How models write a reply: one description drives the reader, the grammar and the writer."""
