//! A cache in which each value is computed once, however many threads ask for it.

use std::any::Any;
use std::hash::{BuildHasher, Hash, Hasher};
use std::num::NonZeroUsize;
use std::sync::LazyLock;

use lru::LruCache;
use parking_lot::Mutex;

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
pub(crate) struct Cache<V>(Mutex<State<V>>);

struct State<V> {
    entries: LruCache<Box<dyn Key>, Deferred<V>>,
    stats: CacheStats,
}

impl<V: Clone + Send + Sync + 'static> Cache<V> {
    /// A cache that keeps `capacity` values, and at least one.
    pub(crate) fn new(capacity: usize) -> Self {
        let entries = LruCache::sparse(NonZeroUsize::new(capacity).unwrap_or(NonZeroUsize::MIN));
        Self(Mutex::new(State { entries, stats: CacheStats::default() }))
    }

    /// Looks `key` up, and adds the value that `define` returns if there is none. A hit allocates nothing.
    pub(crate) fn get<K: Clone + Eq + Hash + Send + 'static>(
        &self,
        key: &K,
        define: impl FnOnce() -> Deferred<V>,
    ) -> Lookup<V> {
        // This is declared before the guard, so that no value is dropped under the lock.
        let _removed;
        let State { entries, stats } = &mut *self.0.lock();
        let Some(value) = entries.get(key as &dyn Key) else {
            let value = define();
            stats.misses += 1;
            _removed = entries.push(Box::new(key.clone()), value.clone());
            return Lookup::Pending(value);
        };
        stats.hits += 1;
        let Some(outcome) = value.peek().cloned() else { return Lookup::Pending(value.clone()) };
        if outcome.is_err() {
            _removed = entries.pop_entry(key as &dyn Key);
        }
        Lookup::Ready(outcome)
    }

    /// Removes the entry of `key` if it is an error. This is for a caller that got the error from its
    /// own [`Deferred`].
    pub(crate) fn forget_error<K: Eq + Hash + Send + 'static>(&self, key: &K) {
        let entries = &mut self.0.lock().entries;
        if let Some(Err(_)) = entries.peek(key as &dyn Key).and_then(Deferred::peek) {
            entries.pop(key as &dyn Key);
        }
    }

    pub(crate) fn stats(&self) -> CacheStats {
        let state = self.0.lock();
        CacheStats { entries: state.entries.len(), ..state.stats }
    }

    pub(crate) fn clear(&self) {
        while let Some(entry) = self.pop_oldest() {
            drop(entry);
        }
    }

    fn pop_oldest(&self) -> Option<(Box<dyn Key>, Deferred<V>)> {
        self.0.lock().entries.pop_lru()
    }
}

/// A key whose type is erased. Keys of different types are never equal.
trait Key: Any + Send {
    /// Hashing through one virtual call is much faster than through a `dyn Hasher`.
    fn digest(&self) -> u64;

    fn equals(&self, other: &dyn Any) -> bool;
}

impl<K: Eq + Hash + Send + 'static> Key for K {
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
        K: Clone + Eq + Hash + Send + 'static,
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
