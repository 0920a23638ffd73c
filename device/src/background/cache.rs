//! A cache in which each value is computed once, however many threads ask for it.

use std::any::Any;
use std::hash::{BuildHasher, Hash, Hasher};
use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use lru::LruCache;
use parking_lot::RwLock;

use super::deferred::Deferred;
use crate::error::DeviceError;

/// How well a cache serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// How many entries it holds now.
    pub entries: usize,
    /// How often it had what was asked for.
    pub hits: u64,
    /// How often it did not.
    pub misses: u64,
}

/// What a [`Cache`] has for a key.
pub(crate) enum Lookup<V> {
    Ready(Result<V, DeviceError>),
    /// The caller starts it or waits for it.
    Pending(Deferred<V>),
}

/// The most recently used values, under keys of any type.
///
/// An error is handed to the next caller that asks for its key, and is then forgotten, since its cause
/// may pass.
///
/// Only the first use of an entry after each miss counts for its age. So lookups share the lock once all
/// that a program needs is cached.
pub(crate) struct Cache<V>(RwLock<State<V>>);

struct State<V> {
    entries: LruCache<Box<dyn Key>, Entry<V>>,
    hits: AtomicU64,
    misses: u64,
}

struct Entry<V> {
    value: Deferred<V>,
    /// The number of misses when this entry was last made the newest.
    renewed_at: u64,
}

impl<V: Clone + Send + Sync + 'static> Cache<V> {
    /// A cache that keeps `capacity` values, and at least one.
    pub(crate) fn new(capacity: usize) -> Self {
        let entries = LruCache::sparse(NonZeroUsize::new(capacity).unwrap_or(NonZeroUsize::MIN));
        Self(RwLock::new(State { entries, hits: AtomicU64::new(0), misses: 0 }))
    }

    /// Looks `key` up, and adds the value that `define` returns if there is none. A hit allocates nothing.
    pub(crate) fn get<K: Clone + Eq + Hash + Send + Sync + 'static>(
        &self,
        key: &K,
        define: impl FnOnce() -> Deferred<V>,
    ) -> Lookup<V> {
        if let Some(value) = self.get_recent(key) {
            return Lookup::Ready(Ok(value));
        }
        // This is declared before the guard, so that no value is dropped under the lock.
        let _removed;
        let State { entries, hits, misses } = &mut *self.0.write();
        let Some(Entry { value, renewed_at }) = entries.get_mut(key as &dyn Key) else {
            let value = define();
            *misses += 1;
            // The entry's first hit still renews it, because others may be used before that.
            _removed =
                entries.push(Box::new(key.clone()), Entry { value: value.clone(), renewed_at: 0 });
            return Lookup::Pending(value);
        };
        *hits.get_mut() += 1;
        *renewed_at = *misses;
        let Some(outcome) = value.peek().cloned() else { return Lookup::Pending(value.clone()) };
        if outcome.is_err() {
            _removed = entries.pop_entry(key as &dyn Key);
        }
        Lookup::Ready(outcome)
    }

    /// The value of `key`, if it is ready and has been used since the last miss.
    fn get_recent(&self, key: &dyn Key) -> Option<V> {
        let state = self.0.read();
        let entry = state.entries.peek(key).filter(|entry| entry.renewed_at == state.misses)?;
        let value = entry.value.peek()?.as_ref().ok()?;
        state.hits.fetch_add(1, Ordering::Relaxed);
        Some(value.clone())
    }

    /// Whether the value of `key` is ready. This counts as no use of it.
    pub(crate) fn has<K: Eq + Hash + Send + Sync + 'static>(&self, key: &K) -> bool {
        let state = self.0.read();
        matches!(state.entries.peek(key as &dyn Key).and_then(|it| it.value.peek()), Some(Ok(_)))
    }

    /// Removes the entry of `key` if it is an error. This is for a caller that got the error from its
    /// own [`Deferred`].
    pub(crate) fn forget_error<K: Eq + Hash + Send + Sync + 'static>(&self, key: &K) {
        let entries = &mut self.0.write().entries;
        if let Some(Err(_)) = entries.peek(key as &dyn Key).and_then(|entry| entry.value.peek()) {
            entries.pop(key as &dyn Key);
        }
    }

    pub(crate) fn stats(&self) -> CacheStats {
        let State { entries, hits, misses } = &*self.0.read();
        CacheStats { entries: entries.len(), hits: hits.load(Ordering::Relaxed), misses: *misses }
    }

    pub(crate) fn clear(&self) {
        while let Some(entry) = self.pop_oldest() {
            drop(entry);
        }
    }

    fn pop_oldest(&self) -> Option<(Box<dyn Key>, Entry<V>)> {
        self.0.write().entries.pop_lru()
    }
}

/// A key whose type is erased. Keys of different types are never equal.
trait Key: Any + Send + Sync {
    /// Hashing through one virtual call is much faster than through a `dyn Hasher`.
    fn digest(&self) -> u64;

    fn equals(&self, other: &dyn Any) -> bool;
}

impl<K: Eq + Hash + Send + Sync + 'static> Key for K {
    fn digest(&self) -> u64 {
        static HASHER: LazyLock<lru::DefaultHasher> = LazyLock::new(Default::default);
        HASHER.hash_one(self)
    }

    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl Hash for dyn Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.digest());
    }
}

impl PartialEq for dyn Key {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other)
    }
}

impl Eq for dyn Key {}

#[cfg(test)]
mod tests {
    use super::*;

    fn get<K>(cache: &Cache<u8>, key: K, outcome: Result<u8, DeviceError>) -> Option<u8>
    where
        K: Clone + Eq + Hash + Send + Sync + 'static,
    {
        match cache.get(&key, || Deferred::new(|| outcome)) {
            Lookup::Ready(outcome) => outcome.ok(),
            Lookup::Pending(value) => value.wait().ok(),
        }
    }

    #[test]
    fn values_are_kept_by_key_and_type_until_they_are_the_oldest() {
        let cache = Cache::new(2);
        assert_eq!([get(&cache, 1u32, Ok(1)), get(&cache, 1i32, Ok(2))], [Some(1), Some(2)]);
        assert_eq!([get(&cache, 1u32, Ok(3)), get(&cache, "new", Ok(4))], [Some(1), Some(4)]);
        assert_eq!([get(&cache, 1u32, Ok(5)), get(&cache, 1i32, Ok(6))], [Some(1), Some(6)]);
        assert_eq!(cache.stats(), CacheStats { entries: 2, hits: 2, misses: 4 });
    }

    #[test]
    fn an_error_is_forgotten_once_it_has_been_reported() {
        let cache = Cache::new(2);
        assert_eq!(get(&cache, 1, Err(DeviceError::Closed)), None);
        assert_eq!([get(&cache, 1, Ok(1)), get(&cache, 1, Ok(2))], [None, Some(2)]);
        assert_eq!(get(&cache, 2, Err(DeviceError::Closed)), None);
        cache.forget_error(&2);
        assert_eq!(get(&cache, 2, Ok(3)), Some(3));
    }
}
