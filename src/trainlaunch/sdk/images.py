"""Tells from the name of one of AWS's images that trainlaunch cannot run a job on it."""

import re

# These are the repositories in the SDK's `image_uri_config`, and those of Nova's recipes.
_BUILT_IN = re.compile(
    r"blazingtext|factorization-machines|forecasting-deepar|image-classification|ipinsights|kmeans"
    r"|knn|lda|linear-learner|ntm|object-detection|object2vec|pca|randomcutforest"
    r"|semantic-segmentation|seq2seq|xgboost"
)
_OTHER_FRAMEWORK = re.compile(
    r"sagemaker-(chainer|mxnet|scikit-learn|tensorflow.*|xgboost)"
    r"|(huggingface-)?(mxnet|tensorflow)-(trcomp-)?training"
)
_RECIPE = re.compile(r"nova-[\w-]+-repo")
_PYTORCH = re.compile(r"(huggingface-)?pytorch-(trcomp-)?training(-neuronx?)?|sagemaker-pytorch")
_OLD_PYTHON = re.compile(r"-(?:cpu|gpu|neuronx?)-(py(?:2|3\d?))\b")
_IN_ECR = re.compile(
    r"(?P<account>\d+)\.dkr\.ecr[\w-]*\.(?P<region>[\w-]+)\.[\w.-]+/(?P<name>[^:@]+)(?P<tag>.*)"
)
_ROLE = re.compile(r"arn:[\w-]+:iam::(?P<account>\d+):")

RECIPE = (
    "Nova's and LLMFT's recipes are not supported: their images start the training in a way of "
    "their own. Submit this job without attach."
)


def region_of(image: object) -> str | None:
    """SageMaker takes an image in ECR only from the job's own region."""
    found = _in_ecr(image)
    return found["region"] if found else None


def check_image(image: object, role: object, *, has_script: bool) -> None:
    """A user's own repository may have any of these names, so the role's account is left alone.

    The SDKs also take a role's name, and give its ARN only as they send the job.
    """
    found = _in_ecr(image)
    own = _ROLE.match(role) if isinstance(role, str) else None
    if not (found and own) or found["account"] == own["account"]:
        return
    name = found["name"]
    if _RECIPE.fullmatch(name):
        raise ValueError(RECIPE)
    if _OTHER_FRAMEWORK.fullmatch(name) or (_BUILT_IN.fullmatch(name) and not has_script):
        raise ValueError(
            f"trainlaunch runs PyTorch scripts, and {name} is the image of a built-in algorithm or "
            "of another framework. Submit this job without attach, or choose a PyTorch image."
        )
    if _PYTORCH.fullmatch(name) and (python := _OLD_PYTHON.search(found["tag"])):
        raise ValueError(
            f"trainlaunch needs Python 3.10 or later, and the image {name}{found['tag']} has "
            f'{python[1]}. Choose a newer image, as with py_version="py312".'
        )


def _in_ecr(image: object) -> re.Match[str] | None:
    """A pipeline's variable has no name yet, so only text can match."""
    return _IN_ECR.fullmatch(image) if isinstance(image, str) else None
