//! Regions, and lists of their pages.

use multirail::transfer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyList, PyMemoryView};

use crate::error::{Failure, Result};
use crate::request::{Request, State};
use crate::slot::Slot;

#[pyclass(frozen)]
pub(crate) struct Region {
    region: Slot<transfer::Region>,
    #[pyo3(get)]
    descriptor: Vec<u8>,
    #[pyo3(get)]
    gpu: Option<u32>,
}

impl Region {
    pub(crate) fn new(region: transfer::Region) -> Self {
        let withdrawn = ("RegionWithdrawn", "the local region has been withdrawn");
        Self {
            descriptor: region.descriptor(),
            gpu: region.gpu(),
            region: Slot::failing_with(region, withdrawn),
        }
    }
}

#[pymethods]
impl Region {
    fn counter(&self, offset: Index) -> Result<u64> {
        self.region.with(|it| Ok(it.counter(offset.0)?))
    }

    fn counter_reaches(&self, offset: Index, at_least: u64) -> Result<Request> {
        let waiting = self
            .region
            .with(|it| Ok(it.counter_reaches(offset.0, at_least)))?;
        Ok(Request::new(State::Counter(waiting)))
    }

    fn close(&self, py: Python<'_>) {
        self.region.close(py);
    }
}

/// A peer's region, as `Peer.region` has read it.
#[pyclass(frozen, module = "multirail")]
pub(crate) struct RemoteRegion(pub(crate) transfer::RemoteRegion);

#[pymethods]
impl RemoteRegion {
    /// How many bytes it has.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len()
    }

    /// How many bytes each of its pages has.
    #[getter]
    fn page_bytes(&self) -> usize {
        self.0.page_bytes()
    }
}

#[pyclass]
pub(crate) struct Batch(pub(crate) transfer::Batch);

#[pymethods]
impl Batch {
    #[new]
    fn new() -> Self {
        Self(transfer::Batch::new())
    }

    fn pages(
        &mut self,
        local: &Region,
        local_pages: Indices,
        remote: &RemoteRegion,
        remote_pages: Indices,
    ) -> Result<()> {
        local.region.with(|local| {
            (self.0).pages(local, &local_pages.0, &remote.0, &remote_pages.0)?;
            Ok(())
        })
    }

    fn ranges(
        &mut self,
        local: &Region,
        local_offsets: Indices,
        remote: &RemoteRegion,
        remote_offsets: Indices,
        lengths: Indices,
    ) -> Result<()> {
        let [ours, theirs, lengths] = [local_offsets.0, remote_offsets.0, lengths.0];
        let [a, b, c] = [ours.len(), theirs.len(), lengths.len()];
        if a != b || b != c {
            let text = format!("{a} local offsets, {b} remote ones and {c} lengths cannot pair up");
            return Err(Failure("BadArgument", text));
        }
        local.region.with(|local| {
            // The first pass is a trial, so that a call that fails adds nothing.
            for batch in [&mut transfer::Batch::new(), &mut self.0] {
                for ((&here, &there), &len) in ours.iter().zip(&theirs).zip(&lengths) {
                    batch.range(local, here, &remote.0, there, len)?;
                }
            }
            Ok(())
        })
    }
}

/// An index, an offset or a length.
pub(crate) struct Index(pub(crate) usize);

fn unsigned(value: i64) -> PyResult<usize> {
    let negative = |_| format!("a page, an offset or a length cannot be negative, as {value} is");
    usize::try_from(value).map_err(|it| Failure("OutOfBounds", negative(it)).into())
}

impl FromPyObject<'_, '_> for Index {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        unsigned(object.extract()?).map(Self)
    }
}

/// Many of them. An array of integers is read whole, with no Python object for each.
struct Indices(Vec<usize>);

impl FromPyObject<'_, '_> for Indices {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let values = match object.is_instance_of::<PyList>() {
            true => read_items(&object)?,
            false => match read_array(&object)? {
                Some(values) => values,
                None if object.hasattr("tolist")? => read_items(&object.call_method0("tolist")?)?,
                None => read_items(&object)?,
            },
        };
        values
            .into_iter()
            .map(unsigned)
            .collect::<PyResult<_>>()
            .map(Self)
    }
}

/// The items of a sequence. Python takes booleans for integers, so a mask would name pages 0 and 1.
fn read_items(object: &Bound<'_, PyAny>) -> PyResult<Vec<i64>> {
    let items: Vec<Bound<'_, PyAny>> = object.extract()?;
    let read = |item: &Bound<'_, PyAny>| match item.is_instance_of::<PyBool>() {
        true => Err(PyTypeError::new_err(
            "an index must be an integer, and not a boolean",
        )),
        false => item.extract(),
    };
    items.iter().map(read).collect()
}

/// The items of a buffer of 32-bit or 64-bit integers, if `object` is one.
fn read_array(object: &Bound<'_, PyAny>) -> PyResult<Option<Vec<i64>>> {
    let Ok(view) = PyMemoryView::from(object) else {
        return Ok(None);
    };
    if view.getattr("ndim")?.extract::<usize>()? != 1 {
        return Ok(None);
    }
    let (format, bytes) = (view.getattr("format")?, view.call_method0("tobytes")?);
    let bytes = bytes.cast::<PyBytes>()?.as_bytes();
    let narrow = bytes.as_chunks().0.iter().copied();
    Ok(Some(match format.extract()? {
        "l" | "L" | "q" | "Q" => {
            (bytes.as_chunks().0.iter().copied().map(i64::from_ne_bytes)).collect()
        }
        "i" => narrow.map(|it| i32::from_ne_bytes(it).into()).collect(),
        "I" => narrow.map(|it| u32::from_ne_bytes(it).into()).collect(),
        _ => return Ok(None),
    }))
}
