//! A hash tree, by which one signature covers several messages and each can still be checked alone.

use aws_lc_rs::digest::{Context, SHA256};

pub(super) type Hash = [u8; 32];

/// The first byte keeps a leaf from passing for a node.
fn hash(kind: u8, parts: &[&[u8]]) -> Hash {
    let mut context = Context::new(&SHA256);
    context.update(&[kind]);
    parts.iter().for_each(|part| context.update(part));
    context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}

pub(super) fn leaf(parts: &[&[u8]]) -> Hash {
    hash(0, parts)
}

/// The lesser comes first, so a path need not say on which side each hash stands.
fn node(one: &Hash, other: &Hash) -> Hash {
    hash(1, &[one.min(other), one.max(other)])
}

/// The root over at least one leaf, and for each leaf the hashes that lead from it to the root.
pub(super) fn grow(leaves: Vec<Hash>) -> (Hash, Vec<Vec<u8>>) {
    let (mut paths, mut level, mut height) = (vec![Vec::new(); leaves.len()], leaves, 0);
    while level.len() > 1 {
        for (leaf, path) in paths.iter_mut().enumerate() {
            level.get((leaf >> height) ^ 1).inspect(|sibling| path.extend_from_slice(*sibling));
        }
        level = level.chunks(2).map(|pair| pair.get(1).map_or(pair[0], |other| node(&pair[0], other))).collect();
        height += 1;
    }
    (level[0], paths)
}

/// The root that a path leads to. `None` if it is no path.
pub(super) fn climb(leaf: Hash, path: &[u8]) -> Option<Hash> {
    const LONGEST: usize = 16;
    let (siblings, rest) = path.as_chunks();
    (rest.is_empty() && siblings.len() <= LONGEST).then(|| siblings.iter().fold(leaf, |own, other| node(&own, other)))
}
