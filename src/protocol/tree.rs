//! A hash tree (Merkle tree), which lets one signature cover several messages that can each be checked alone.

use aws_lc_rs::digest::{Context, SHA256};

pub(super) type Hash = [u8; 32];

/// `kind` is hashed first, so that a leaf can never be taken for an inner node.
fn hash(kind: u8, parts: &[&[u8]]) -> Hash {
    let mut context = Context::new(&SHA256);
    context.update(&[kind]);
    for part in parts {
        context.update(part);
    }
    context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}

pub(super) fn leaf(parts: &[&[u8]]) -> Hash {
    hash(0, parts)
}

/// The smaller hash goes first, so a path need not say on which side each sibling is.
fn node(one: &Hash, other: &Hash) -> Hash {
    hash(1, &[one.min(other), one.max(other)])
}

/// Returns the root, and for each leaf its path: the sibling hashes from the leaf up to the root. There must be at
/// least one leaf.
pub(super) fn build(leaves: Vec<Hash>) -> (Hash, Vec<Vec<u8>>) {
    let mut paths = vec![Vec::new(); leaves.len()];
    let mut level = leaves;
    let mut height = 0;
    while level.len() > 1 {
        for (leaf, path) in paths.iter_mut().enumerate() {
            // The last node of a level may have no sibling, and then moves up unchanged.
            if let Some(sibling) = level.get((leaf >> height) ^ 1) {
                path.extend_from_slice(sibling);
            }
        }
        level = level.chunks(2).map(|pair| pair.get(1).map_or(pair[0], |other| node(&pair[0], other))).collect();
        height += 1;
    }
    (level[0], paths)
}

/// The root that a path leads to, or `None` if the path is too long or is not a whole number of hashes.
pub(super) fn root_from_path(leaf: Hash, path: &[u8]) -> Option<Hash> {
    const MAX_HEIGHT: usize = 16;
    let (siblings, rest) = path.as_chunks();
    (rest.is_empty() && siblings.len() <= MAX_HEIGHT)
        .then(|| siblings.iter().fold(leaf, |own, other| node(&own, other)))
}
