//! The garden template, as a newcomer uses it: with no `muster dev`.

use serde_json::{Value, json};

use crate::support::{System, assert_has, each};

fn garden() -> System {
    let system = System::empty();
    system.muster(&["init", "--template", "garden"]).expect(0);
    system
}

fn memories(system: &System) -> Value {
    system.muster(&["memory", "eve", "--json"]).expect(0).json()["memories"].clone()
}

#[test]
fn eve_hears_of_the_water_a_tick_later_and_goes_to_look() {
    let system = garden();
    assert_has(&system.muster(&["run", "adam", "water"]).expect(0).stdout, &["water at (7, 2)"]);
    assert_eq!(memories(&system), json!([]));

    system.muster(&["tick"]).expect(0);
    let kept = memories(&system);
    assert_eq!(each(&kept, "/content"), json!(["There is water at (7, 2)."]));
    let facts = ["sender", "sent_tick", "tick", "status", "revision"].map(|key| kept[0][key].clone());
    assert_eq!(json!(facts), json!(["adam", 0, 1, "verified", 1]));

    let messages = system.muster(&["messages", "--json"]).expect(0).json();
    let events = messages["messages"][0]["events"].as_array().unwrap();
    let place = |name: &str| events.iter().position(|event| event["event"] == name).expect(name);
    assert!(["queued", "delivered", "remembered", "verified"].map(place).is_sorted(), "{events:#?}");
    let look = system.show(events[place("started")]["detail"].as_str().unwrap());
    assert_eq!(look["output"], "There is water at (7, 2), so adam's claim is verified.");
}

#[test]
fn a_false_claim_is_refuted_and_idle_talk_ignored() {
    let system = garden();
    for words in ["Good morning.", "There is water at (1, 3)."] {
        system.muster(&["send", "--from", "adam", "eve", words]).expect(0);
    }
    assert_eq!(each(&memories(&system), "/status"), json!(["refuted"]));
}

#[test]
fn adam_finds_what_the_world_file_holds() {
    let system = garden();
    system.write("world.txt", "A#~\n.#E\n~#.\n");
    assert_has(&system.muster(&["run", "adam", "water"]).expect(0).stdout, &["water at (0, 2), 2 steps"]);
    system.muster(&["tick"]).expect(0);
    assert_eq!(each(&memories(&system), "/status"), json!(["unverified"]), "the rocks keep Eve from looking");
}
