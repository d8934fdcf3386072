# Each site holds only partition.classes_per_site of the classes; by default half
type: classes
classes_per_site: null
alpha: 10.0
