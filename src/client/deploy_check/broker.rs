//! The findings about a broker that refuses the system's streams or consumers, or would.

use crate::client::Client;
use crate::error::Result;
use crate::protocol::LEADER;
use crate::spec::audit::Finding;

impl Client {
    pub(super) async fn refused_set_up(&self) -> Result<Vec<Finding>> {
        let system = &self.project.system;
        let provisioning = self.bus.provisioning();
        let problem = if provisioning.is_done().await? {
            self.problem_of_leaders().await
        } else {
            self.bus.presence().next_of_leader().await.and_then(|heartbeat| heartbeat.problem)
        };
        if let Some(problem) = problem {
            return Ok(vec![Finding::error(LEADER, problem, "see docs/operations/brokers.md")]);
        }
        let refusals =
            provisioning.foresee_refusals(system.stream_replicas, system.lanes_to_set_up(false).len()).await?;
        Ok(refusals
            .iter()
            .map(|why| Finding::error("broker", why.message(), why.remedy().unwrap_or_default()))
            .collect())
    }
}
