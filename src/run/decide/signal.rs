//! What happens when a SIGNAL arrives, and how unread signals reach the pauses that wait for them.

use super::Decider;
use crate::protocol::{Signal, SignalBody};
use crate::run::event::Event;

impl Decider<'_> {
    pub(super) fn handle_signal(&mut self, body: SignalBody) {
        match body {
            SignalBody::Send(signal) => self.record_signal(signal),
            SignalBody::Want { run, pause, name } => {
                if !self.run.signals.knows(&(run.clone(), pause)) {
                    self.emit(Event::SignalWanted { run, pause, name });
                }
            }
            SignalBody::Withdraw { run, pause } => self.emit(Event::SignalWithdrawn { run, pause }),
            // This decision ends the run, and with it every pause.
            SignalBody::Wake {} if !self.has_payloads => {}
            SignalBody::Wake {} => {
                for number in self.run.sleeps() {
                    self.explain(self.run.pauses.open[&number].pause.at, "woken before its time");
                    self.end_sleep(number);
                }
            }
            SignalBody::Deliver { pause, payload } => {
                if self.run.is_paused(pause) && !self.run.signals.delivered.contains_key(&pause) {
                    self.emit(Event::SignalDelivered { pause, payload });
                }
            }
        }
    }

    fn record_signal(&mut self, signal: Signal) {
        if self.run.signals.has(&signal) {
            return;
        }
        let limit = self.env.system.limits.signals;
        let is_awaited = self.run.signals.is_awaited(&signal.name);
        let why = if self.run.concluded.is_some() || (self.run.is_ending() && !self.run.may_still_wait()) {
            "the run has ended".to_owned()
        } else if self.run.start.parent.is_some() {
            format!("only its root run, {}, takes signals", self.run.start.root_id)
        } else if self.run.signals.unread >= limit && !is_awaited {
            format!("the run has {limit} unread signals (`limits.signals`)")
        } else {
            self.explain(None, format!("the signal `{}` has come", signal.name));
            return self.emit(Event::Signalled(Box::new(signal)));
        };
        self.explain(None, format!("the signal `{}` was refused: {why}", signal.name));
        self.emit(Event::SignalRefused { name: signal.name, key: signal.key, why });
    }

    /// Gives one unread signal to a pause that waits for it, in this run or in a nested one.
    pub(super) fn pass_on_signal(&mut self, signal: usize, (run, pause): (String, usize)) {
        if run == self.run.start.run_id {
            self.end_pause_with(pause, self.run.signals.all[signal].payload.clone(), Some(signal));
        } else {
            self.emit(Event::SignalForwarded { signal, run, pause });
        }
    }
}
