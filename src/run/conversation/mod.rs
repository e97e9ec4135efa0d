//! What a run's log says about its models' conversations.
