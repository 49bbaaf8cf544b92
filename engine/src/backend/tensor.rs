use std::any::Any;
use std::ops::Range;
use std::rc::Rc;

/// A matrix of f32 in a back end's memory, or a view of part of one. Clones share the memory.
#[derive(Clone)]
pub struct Tensor {
    buffer: Rc<dyn Any>,
    pub count: usize,
    pub width: usize,
    pub(super) offset: usize,
    pub(super) stride: usize,
}

impl Tensor {
    pub(super) fn new(buffer: impl Any, count: usize, width: usize) -> Self {
        let buffer: Rc<dyn Any> = Rc::new(buffer);
        #[cfg(test)]
        super::tests::note_allocation(&buffer, 4 * count * width);
        Self { buffer, count, width, offset: 0, stride: width }
    }

    pub(super) fn buffer<T: Any>(&self) -> &T {
        self.buffer.downcast_ref().expect("a tensor stays on the back end that made it")
    }

    /// The same for all the handles of one buffer.
    pub fn address(&self) -> usize {
        Rc::as_ptr(&self.buffer).addr()
    }

    pub fn is_same_view(&self, other: &Self) -> bool {
        let place = |view: &Self| [view.address(), view.offset, view.stride, view.count, view.width];
        place(self) == place(other)
    }

    /// Whether a write would be seen through another handle.
    pub fn is_shared(&self) -> bool {
        Rc::strong_count(&self.buffer) > 1
    }

    pub fn rows(&self, range: Range<usize>) -> Self {
        assert!(range.end <= self.count, "rows {range:?} of {}", self.count);
        Self { count: range.len(), offset: self.offset + range.start * self.stride, ..self.clone() }
    }

    pub fn columns(&self, range: Range<usize>) -> Self {
        assert!(range.end <= self.width, "columns {range:?} of {}", self.width);
        Self { width: range.len(), offset: self.offset + range.start, ..self.clone() }
    }

    /// The same elements in rows of another width.
    pub fn reshape(&self, width: usize) -> Self {
        let len = self.count * self.width;
        assert!(self.is_dense() && len.is_multiple_of(width), "{} x {} in rows of {width}", self.count, self.width);
        Self { count: len / width, width, stride: width, ..self.clone() }
    }

    pub(super) fn is_dense(&self) -> bool {
        self.stride == self.width || self.count <= 1
    }

    /// Where a row lies in the buffer.
    pub(super) fn span(&self, row: usize) -> Range<usize> {
        let start = self.offset + row * self.stride;
        start..start + self.width
    }
}
