//! What models were sent, and what they said.
