"""A variational Gaussian process, with cuSOLVER's Cholesky."""

import gpytorch
import parts
import torch


class Process(gpytorch.models.ApproximateGP):
    def __init__(self, points):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, distribution))
        self.mean, self.kernel = (
            gpytorch.means.ConstantMean(),
            gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel()),
        )

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


model = Process(torch.randn(4096, 16))
bound = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, 10**5).cuda()
parts.train(
    bound,
    parts.loader(lambda g: torch.randn(16, generator=g), parts.batch_size(4096)),
    lambda x: -bound(model(x), x.sum(1)),
)
