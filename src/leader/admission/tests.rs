use super::*;

const MIB: u64 = 1 << 20;

fn fill(queue: &Arc<Queue>, bytes: u64) -> Vec<RunPermit> {
    std::iter::from_fn(|| queue.arrive(bytes).into_permit()).collect()
}

#[test]
fn each_target_leaves_memory_for_the_next_and_none_gets_nothing() {
    let admission = Admission::new(1000, 100 * MIB);
    let [a, b, c] = ["a", "b", "c"].map(|target| admission.queue(Lane::queue(0, target)));
    let held = [fill(&a, MIB), fill(&b, MIB), fill(&c, 500 * MIB)];
    assert_eq!(held.each_ref().map(Vec::len), [50, 25, 1]);
}

#[test]
fn a_new_run_does_not_pass_a_backlog() {
    let queue = Admission::new(2, 100 * MIB).queue(Lane::queue(0, "a"));
    queue.set_backlog(2);
    assert!(fill(&queue, 1).is_empty());
    queue.set_backlog(0);
    assert_eq!(fill(&queue, 1).len(), 2);
}

#[test]
fn runs_that_outgrow_the_memory_make_way_but_for_the_last() {
    let queue = Admission::new(3, 100 * MIB).queue(Lane::queue(0, "a"));
    let mut permits = fill(&queue, MIB);
    assert!(permits[0].resize(90 * MIB) && !permits[1].resize(90 * MIB));
    permits.truncate(1);
    assert!(permits[0].resize(900 * MIB));
}

/// The high, the normal and the low queue of one target.
fn queues(concurrency: usize) -> [Arc<Queue>; 3] {
    let admission = Admission::new(concurrency, 1000 * MIB);
    Priority::ALL.map(|priority| admission.queue(Lane::queue(0, "a").with_priority(priority)))
}

#[test]
fn a_run_takes_the_places_of_lower_priorities_and_not_those_of_higher_ones() {
    let [high, normal, low] = queues(4);
    let held = [fill(&low, 1), fill(&normal, 1), fill(&high, 1)];
    assert_eq!(held.each_ref().map(Vec::len), [4, 4, 4]);
    drop(held);

    let _going = high.arrive(1).into_permit();
    normal.set_backlog(2);
    assert_eq!(fill(&low, 1).len(), 1);
    normal.set_backlog(0);
    assert_eq!(fill(&normal, 1).len(), 3);
}

#[tokio::test]
async fn backlogs_of_lower_priorities_get_their_turns() {
    let queues = queues(1);
    queues.iter().for_each(|queue| queue.set_backlog(1000));
    let mut started = [0; 3];
    for _ in 0..200 {
        let next = queues.iter().rfind(|queue| (queue.gate().room)() > 0).unwrap();
        drop(next.ticket_from_lane().admit(1).await);
        started[next.priority.rank()] += 1;
    }
    assert_eq!(started, [168, 21, 11]);
}

#[test]
fn a_priority_with_nothing_waiting_saves_up_no_turns() {
    let [_, normal, low] = queues(1);
    (0..100).for_each(|_| drop(normal.arrive(1).into_permit().unwrap()));
    let _going = normal.arrive(1);
    assert!(fill(&low, 1).is_empty());
}
