//! Finds the graph that a piece has for some inputs.

use std::sync::Arc;

use bytes::Bytes;
use gpulanes::Scope;

use super::{Caller, Dispatcher, Entry};
use crate::array::Array;
use crate::error::{Error, invalid};
use crate::exec::GraphSpec;
use crate::operators::{InputSpec, MAX_LIST_LEN, Piece};
use crate::prepared::start_read;
use crate::signature::Source;

impl Dispatcher {
    /// Gets the graph, and checks what only that graph knows about the `sources`. It returns those too, with each
    /// that the graph is made for as an array. See [`GraphCache::get`](crate::exec::GraphCache::get) for `is_hurried`.
    pub(crate) async fn graph(
        &self,
        Caller { scope, location, .. }: Caller<'_>,
        piece: &Arc<Piece>,
        mut sources: Vec<Source>,
        probes_from: Option<usize>,
        is_hurried: bool,
    ) -> Result<(Entry, Vec<Source>), Error> {
        let mut inputs = Vec::with_capacity(sources.len());
        for (source, input) in sources.iter_mut().zip(&piece.inputs) {
            let mut elements = None;
            if let Some(node) = input.needed_on_host_by {
                let scope = scope.called_from(location);
                let array =
                    Box::pin(async { self.read(&scope, source.clone(), node).await }).await?;
                // The elements are copied, so that the cache of graphs keeps no larger buffer alive.
                (elements, *source) =
                    (Some(Bytes::copy_from_slice(array.as_bytes())), Source::Host(array));
            }
            inputs.push(InputSpec {
                element: source.element(),
                shape: source.shape().into(),
                elements,
            });
        }
        let spec = GraphSpec { piece: piece.clone(), inputs, probes_from };
        let entry = self.graphs.get(spec, is_hurried, scope, location).await?;
        for (lengths, node) in &entry.single().lengths_inputs {
            if let Source::Host(array) = &sources[lengths.input] {
                lengths.check(array).map_err(|problem| problem.in_node(node))?;
            }
        }
        Ok((entry, sources))
    }

    /// The elements of `source`, which this `node` needs on the host.
    pub(crate) async fn read(
        &self,
        scope: &Scope,
        source: Source,
        node: usize,
    ) -> Result<Array, Error> {
        let len: usize = source.shape().iter().product();
        if len > MAX_LIST_LEN {
            let problem =
                invalid!("it needs {len} elements on the host, and the limit is {MAX_LIST_LEN}");
            return Err(problem.in_node(self.graphs.network().label(node)));
        }
        match source {
            Source::Host(array) => Ok(array),
            Source::Device(tensor) => {
                self.count_host_reads(1);
                start_read(scope, &tensor).await?.await
            }
        }
    }
}
