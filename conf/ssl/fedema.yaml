# BYOL in which a site keeps more of its own weights the further it has diverged
type: fedema
local_share: 0.7
