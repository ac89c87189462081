# kubectl apply -k deploy/kubernetes, once the Secret exists. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenweir
resources:
  - proxy.yaml
  - redis.yaml
  - models.yaml
configMapGenerator:
  - name: tokenweir
    files: [config.yaml]
    # Under one name, a new config reaches the running pods and --watch reloads it.
    options: {disableNameSuffixHash: true}
# Where you pushed the Dockerfile's `proxy` and `cuda` targets.
images:
  - {name: tokenweir, newName: tokenweir, newTag: proxy}
  - {name: tokenweir-engine, newName: tokenweir, newTag: cuda}
