//! An AVL tree of ranges that finds a covering one in O(log n), however they overlap.
//!
//! The caller allocates and frees the nodes, so the tree can be edited under a spin lock.

use core::cmp::Ordering;

use allocator_api2::{alloc::AllocError, boxed::Box};

/// Names an address space.
pub(super) type Space = (u64, u64);

/// An address space, and an address in it.
pub(super) type Point = (Space, u64);

/// A range's first and last points.
type Bounds = (Point, Point);

const LEFT: usize = 0;
const RIGHT: usize = 1;

pub(super) struct Node<V> {
    bounds: Bounds,
    /// The highest last point of any range in this subtree.
    max_last: Point,
    height: u8,
    children: [Tree<V>; 2],
    value: V,
}

impl<V> Node<V> {
    pub(super) fn try_new(bounds: Bounds, value: V) -> Result<Box<Self>, AllocError> {
        Box::try_new(Self {
            bounds,
            max_last: bounds.1,
            height: 1,
            children: [Tree::EMPTY; 2],
            value,
        })
    }

    /// Recomputes `height` and `max_last` from the children.
    fn update_summary(&mut self) {
        (self.height, self.max_last) = (1, self.bounds.1);
        for child in self.children.iter().flat_map(|child| &child.0) {
            self.height = self.height.max(child.height + 1);
            self.max_last = self.max_last.max(child.max_last);
        }
    }

    /// The side that is higher than the other by more than `tolerance`.
    fn higher_side(&self, tolerance: u8) -> Option<usize> {
        let [left, right] = self.children.each_ref().map(Tree::height);
        (left.abs_diff(right) > tolerance).then_some(usize::from(right > left))
    }

    /// Swaps places with the child on `side`.
    fn rotate(node: &mut Box<Self>, side: usize) {
        let mut other = node.children[side].0.take().expect("it is the higher side");
        node.children[side].0 = other.children[1 - side].0.take();
        node.update_summary();
        core::mem::swap(node, &mut other);
        node.children[1 - side].0 = Some(other);
        node.update_summary();
    }

    /// Restores the balance and the summary after one child's height changed by at most one.
    fn rebalance(node: &mut Box<Self>) {
        let Some(side) = node.higher_side(1) else {
            return node.update_summary();
        };
        if let Some(child) = &mut node.children[side].0
            && child.higher_side(0) == Some(1 - side)
        {
            Self::rotate(child, 1 - side);
        }
        Self::rotate(node, side);
    }
}

/// Distinct ranges, ordered by their bounds.
pub(super) struct Tree<V>(Option<Box<Node<V>>>);

impl<V> Tree<V> {
    pub(super) const EMPTY: Self = Self(None);

    fn height(&self) -> u8 {
        self.0.as_ref().map_or(0, |root| root.height)
    }

    pub(super) fn find_covering(&self, (first, last): Bounds) -> Option<&V> {
        let mut node = self.0.as_ref()?;
        loop {
            let [left, right] = &node.children;
            let next = if node.bounds.0 > first {
                left
            } else if node.bounds.1 >= last {
                return Some(&node.value);
            } else if left.0.as_ref().is_some_and(|left| left.max_last >= last) {
                // Everything there starts early enough, so one of them covers the range.
                left
            } else {
                right
            };
            node = next.0.as_ref()?;
        }
    }

    pub(super) fn find_overlapping(&self, (first, last): Bounds) -> Option<&V> {
        // A range overlaps if it starts by `last` and ends from `first` on.
        self.find_covering((last, first))
    }

    pub(super) fn get_mut(&mut self, bounds: Bounds) -> Option<&mut V> {
        let mut node = self.0.as_mut()?;
        while node.bounds != bounds {
            let side = usize::from(bounds > node.bounds);
            node = node.children[side].0.as_mut()?;
        }
        Some(&mut node.value)
    }

    pub(super) fn insert(&mut self, new: Box<Node<V>>) {
        let Some(root) = &mut self.0 else {
            self.0 = Some(new);
            return;
        };
        let side = usize::from(new.bounds > root.bounds);
        root.children[side].insert(new);
        Node::rebalance(root);
    }

    pub(super) fn remove(&mut self, bounds: Bounds) -> Option<Box<Node<V>>> {
        let root = self.0.as_mut()?;
        let removed = match bounds.cmp(&root.bounds) {
            Ordering::Less => root.children[LEFT].remove(bounds),
            Ordering::Greater => root.children[RIGHT].remove(bounds),
            Ordering::Equal => return self.remove_root(),
        };
        Node::rebalance(root);
        removed
    }

    fn remove_first(&mut self) -> Option<Box<Node<V>>> {
        let root = self.0.as_mut()?;
        if let Some(first) = root.children[LEFT].remove_first() {
            Node::rebalance(root);
            return Some(first);
        }
        let right = root.children[RIGHT].0.take();
        core::mem::replace(&mut self.0, right)
    }

    fn remove_root(&mut self) -> Option<Box<Node<V>>> {
        let mut root = self.0.take()?;
        self.0 = match root.children[RIGHT].remove_first() {
            Some(mut successor) => {
                core::mem::swap(&mut successor.children, &mut root.children);
                Node::rebalance(&mut successor);
                Some(successor)
            }
            None => root.children[LEFT].0.take(),
        };
        Some(root)
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Checks the balance and the summaries, and returns the tree's height and `max_last`.
    fn audit(tree: &Tree<Bounds>) -> (u8, Point) {
        let Some(node) = &tree.0 else {
            return (0, Point::default());
        };
        let [left, right] = node.children.each_ref().map(audit);
        assert!(left.0.abs_diff(right.0) <= 1);
        assert_eq!(node.height, left.0.max(right.0) + 1);
        assert_eq!(node.max_last, left.1.max(right.1).max(node.bounds.1));
        (node.height, node.max_last)
    }

    fn bounds() -> impl Strategy<Value = Bounds> {
        (0..2u64, 0..16u64, 0..6u64)
            .prop_map(|(space, at, len)| (((space, 0), at), ((space, 0), at + len)))
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn stays_balanced_and_agrees_with_a_set(
            steps in prop::collection::vec((bounds(), bounds()), 0..400),
        ) {
            let (mut tree, mut set) = (Tree::EMPTY, BTreeSet::new());
            for (toggled, wanted) in steps {
                if set.remove(&toggled) {
                    prop_assert_eq!(tree.remove(toggled).map(|node| node.value), Some(toggled));
                } else {
                    set.insert(toggled);
                    tree.insert(Node::try_new(toggled, toggled).unwrap());
                }
                audit(&tree);
                let covers = |range: &Bounds| range.0 <= wanted.0 && range.1 >= wanted.1;
                match tree.find_covering(wanted) {
                    Some(found) => prop_assert!(covers(found) && set.contains(found)),
                    None => prop_assert!(!set.iter().any(covers)),
                }
                let overlaps = |range: &Bounds| range.0 <= wanted.1 && range.1 >= wanted.0;
                let found = tree.find_overlapping(wanted);
                prop_assert_eq!(found.map(overlaps), set.iter().any(overlaps).then_some(true));
                prop_assert_eq!(tree.get_mut(wanted).copied(), set.get(&wanted).copied());
            }
        }
    }
}
