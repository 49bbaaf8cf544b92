//! For tests: what a GPU would be asked to run, with nothing run.

use moonwell_shaders::Shader;

use super::recorder::Size;
use super::*;

#[cfg_attr(target_vendor = "apple", allow(dead_code, reason = "only the tests of MSL read all of it"))]
pub struct Dispatch {
    pub shader: &'static Shader,
    pub overrides: Vec<(&'static str, usize)>,
    /// How many buffers are read, and how many after those are written.
    pub bindings: [usize; 2],
    pub parameters: Vec<u32>,
    pub groups: [usize; 3],
    pub work: usize,
}

thread_local!(static LOG: RefCell<Option<Vec<Dispatch>>> = const { RefCell::new(None) });

/// Those that `work` asks for on this thread.
pub fn dispatches(work: impl FnOnce()) -> Vec<Dispatch> {
    LOG.set(Some(Vec::new()));
    work();
    LOG.take().unwrap()
}

pub fn intercepts((shader, overrides): Kernel, bindings: [usize; 2], parameters: &[u32], (groups, work): Size) -> bool {
    let dispatch =
        || Dispatch { shader, overrides: overrides.into(), bindings, parameters: parameters.into(), groups, work };
    LOG.with_borrow_mut(|log| log.as_mut().map(|log| log.push(dispatch())).is_some())
}

/// Lets a whole model through [`dispatches`]: its rows take no memory, and its routes are made up.
pub struct Dry {
    gpu: Gpu,
    routes: RefCell<Vec<f32>>,
}

impl Dry {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, routes: RefCell::default() }
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self, $($argument: $type),*) $(-> $result)? {
            self.gpu.$name($($argument),*)
        })*
    };
}

impl Backend for Dry {
    fn tensor(&self, count: usize, width: usize) -> Tensor {
        Tensor::new(self.gpu.pool.take(&self.gpu.device, 0, usize::MAX), count, width)
    }

    fn zeros(&self, count: usize, width: usize) -> Tensor {
        self.tensor(count, width)
    }

    fn upload(&self, values: &[f32], width: usize) -> Tensor {
        self.tensor(values.len() / width, width)
    }

    fn write(&self, _: &[f32], _: &Tensor) {}

    fn read_later(&self, rows: &Tensor) -> Pending {
        let mut values = self.routes.take();
        values.resize(rows.count * rows.width, 0.0);
        Box::new(|| Ok(values))
    }

    /// Every token chooses expert 0, and the rest are spread evenly.
    fn route(&self, logits: &Tensor, bias: &Tensor, scale: f32, y: &Tensor) {
        let chosen = y.width / 2;
        let apart = (logits.width - 1) / chosen;
        for row in 0..y.count {
            let ids = (0..chosen).map(|rank| if rank == 0 { 0 } else { rank * apart + row % apart } as f32);
            self.routes.borrow_mut().extend(ids.chain(vec![1.0; chosen]));
        }
        self.gpu.route(logits, bias, scale, y);
    }

    fn transfer(&self, _: &WeightSlice, _: &WeightSlice, _: usize) {}

    fn fence(&self) -> Fence {
        None
    }

    forward! {
        info() -> &Info;
        keep_spare(bytes: usize);
        weight_buffer(bytes: usize, tier: Tier) -> Result<WeightBuffer>;
        matmul(x: &Tensor, buffer: &WeightBuffer, format: Format, jobs: &[Job], y: &Tensor);
        linear(x: &Tensor, blocks: &[Block], y: &Tensor);
        matmul_chosen(x: &Tensor, chosen: Chosen, y: &Tensor);
        batched_gemm(product: BatchedGemm);
        norm(x: &Tensor, weight: &Tensor, epsilon: f32, y: &Tensor);
        layer_norm(x: &Tensor, affine: &Tensor, epsilon: f32, y: &Tensor);
        elementwise(function: Elementwise, a: &Tensor, b: &Tensor, y: &Tensor);
        gather(x: &Tensor, picks: &[Pick], y: &Tensor);
        mix_residuals(mixture: Mixture, y: &Tensor);
        convolve(convolution: Convolution);
        delta_rule(rule: DeltaRule);
        softmax_page(page: SoftmaxPage);
        index_scores(queries: &Tensor, weights: &Tensor, keys: &Tensor, y: &Tensor);
        top_k(scores: &Tensor, y: &Tensor);
        take_rows(page: &Tensor, first: usize, positions: &Tensor, y: &Tensor);
        plain_read(slice: &WeightSlice, bytes: usize);
        peak() -> u64;
    }
}
