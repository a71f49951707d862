from funcgraph_dist import BaseStore, task


@task
def copy_item(namespace, source, target, *, store: BaseStore):
    store.put(namespace, target, store.get(namespace, source).value)
    return store.search(namespace)
