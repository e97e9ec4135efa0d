//! The conversations of model agents, teams and sessions.
