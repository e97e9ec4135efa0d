//! What a run's tasks are given of its states, its team and its budget, and what their results change.

use serde_json::Value;

use crate::protocol::{Changes, Exchange, LEADER, Outcome, Payload, Shared, State, Status, TeamContext, Timestamp};
use crate::run::Run;
use crate::run::event::{At, Start};
use crate::run::state::step::Unit;
use crate::spec::{Mode, Plan, template::Scope};

/// What the run inherited or read from its session, over the initial values.
pub(crate) fn begin(start: &Start, plan: &Plan) -> Result<Shared, String> {
    let inherited = start.shared.as_ref().map(Payload::parse::<Shared>).transpose();
    let mut shared = inherited.map_err(|error| format!("its state is unreadable: {error}"))?.unwrap_or_default();
    if start.parent.is_none() {
        shared.states.begin(State::Session, &plan.session_state);
    }
    if let Some(workflow) = plan.workflows.get(&start.target) {
        shared.states.begin(State::Workflow, &workflow.workflow_session_state);
    }
    if let Some(team) = plan.teams.get(&start.target) {
        shared.states.begin(State::Team, &team.team_session_state);
    }
    Ok(shared)
}

impl Run {
    /// A result names only the keys that it changes, so results that ran side by side do not undo each other.
    pub(crate) fn take_changes(&mut self, now: Timestamp, at: At, changes: &Payload) {
        let Changes { states, history } = changes.parse().unwrap_or_default();
        let nested = self.plan.is_nested(&self.workflow.steps[at.step].agent);
        for (state, changes) in states.0.into_iter().filter(|(_, changes)| !changes.is_empty()) {
            let keys = crate::text::clip(&changes.keys().cloned().collect::<Vec<_>>().join(", "), 500);
            if self.shared.states.0.contains_key(&state) {
                self.shared.states.apply(state, &changes);
                self.changes.states.of(state).extend(changes);
                self.decisions.push((now, Some(at), format!("changed `{state}`: {keys}")));
            } else if !nested {
                self.decisions.push((now, Some(at), format!("did not change {keys}: this run has no `{state}`")));
            }
        }
        self.changes.history.extend(history.into_iter().filter(|_| nested));
        self.snapshots = Default::default();
    }

    /// What the run as a whole changes, if it ends with this output.
    pub(super) fn final_changes(&self, output: &Payload) -> Option<Payload> {
        let mut changes = self.changes.clone();
        if self.lead.is_some() && self.start.session.is_some() {
            let (task, answer) = (self.start.input.value().clone(), output.value().clone());
            changes.history.push(Exchange { name: self.start.target.clone(), task, answer });
        }
        if self.start.parent.is_none() {
            changes.states.0.retain(|state, _| *state == State::Session);
        }
        changes.pack()
    }

    pub(crate) fn shared_with(&self, nested: bool) -> Option<Payload> {
        let make = || {
            let Shared { states, team, history } = &self.shared;
            let team = self.team_context().or_else(|| team.clone());
            let history = if nested { history.clone() } else { Vec::new() };
            let worth_sending = nested || team.is_some() || !states.is_empty();
            worth_sending.then(|| Payload::of(&Shared { states: states.clone(), team, history }))
        };
        if self.lead.is_some() { make() } else { self.snapshots[usize::from(nested)].get_or_init(make).clone() }
    }

    fn team_context(&self) -> Option<TeamContext> {
        let (lead, outer) = (self.lead.as_ref()?, self.shared.team.as_ref());
        let exchange = |(name, unit): (&String, &Unit)| {
            let answer = unit.outcome().filter(|outcome| name != LEADER && outcome.status != Status::Failed)?;
            let (task, answer) = (unit.given.as_ref()?.value().clone(), answer.output.value().clone());
            Some(Exchange { name: name.clone(), task, answer })
        };
        let units = self.workflow.steps.iter().zip(&self.steps).map(|(step, state)| (&step.agent, &state.units()[0]));
        let mut members = self.plan.agents_under(&lead.team.members);
        members.extend(outer.iter().flat_map(|outer| &outer.members));
        Some(TeamContext {
            name: self.start.target.clone(),
            context: lead.context.clone(),
            interactions: units.filter(|_| lead.team.share_member_interactions).filter_map(exchange).collect(),
            members: members.into_iter().cloned().collect(),
            state_in_messages: lead.team.add_state_in_messages,
            quiet: self.keeps_agents_quiet(),
        })
    }

    /// Whether this run is a member's, of a team that does not show what its members say.
    pub fn is_quiet(&self) -> bool {
        self.shared.team.as_ref().is_some_and(|outer| outer.quiet)
    }

    /// The words of the member that a team routes to are the team's own answer, so they always stream.
    pub fn keeps_agents_quiet(&self) -> bool {
        self.is_quiet() || self.team().is_some_and(|team| team.mode == Mode::Coordinate && !team.show_members_responses)
    }

    pub(super) fn with_states(&self, scope: Scope) -> Scope {
        Scope::STATES.into_iter().fold(scope, |scope, (name, state)| {
            scope.with(name, &Value::Object(self.shared.states.0.get(&state).cloned().unwrap_or_default()))
        })
    }

    pub(crate) fn tokens_left(&self) -> Option<u64> {
        let budget = self.workflow.token_budget.into_iter().chain(self.start.tokens_left).min()?;
        Some(budget.saturating_sub(self.usage.tokens()))
    }

    /// What the run must add to its session before it ends.
    pub fn for_session(&self) -> Option<&Payload> {
        self.concluded.as_ref().and_then(|outcome: &Outcome| outcome.changes.as_ref())
    }
}
